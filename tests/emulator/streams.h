/* Queues of work that is put off until something waits for it. Only what a wait strictly depends on
 * is run, so work that lacks a fence runs out of order. */
#ifndef HALFOPS_EMULATOR_STREAMS_H
#define HALFOPS_EMULATOR_STREAMS_H

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

namespace emulator {

struct Stream;

/* The point in a stream after its first `count` items. */
struct Mark {
    Stream *stream = nullptr;
    uint64_t count = 0;
};

struct Stream {
    /* The legacy stream and the blocking streams of a device wait for each other's earlier work. */
    enum Kind { LEGACY, BLOCKING, NON_BLOCKING };
    struct Item {
        std::function<void()> run;
        std::vector<Mark> after;
    };

    int device;
    Kind kind;
    std::deque<Item> pending{};
    uint64_t finished = 0;

    Mark end() { return {this, finished + pending.size()}; }
};

/* Streams are never destroyed. */
inline auto &streams = *new std::deque<Stream>;

inline void run_until(Mark mark) {
    while (mark.stream && mark.stream->finished < mark.count) {
        Stream::Item &item = mark.stream->pending.front();
        for (const Mark &earlier : item.after) {
            run_until(earlier);
        }
        if (item.run) {
            item.run();
        }
        mark.stream->pending.pop_front();
        mark.stream->finished++;
    }
}

/* As on a GPU, the host blocks when it gets too far ahead. */
inline Mark enqueue(Stream &stream, std::function<void()> run = {}, Mark after = {}) {
    constexpr size_t QUEUE_LENGTH = 4096;
    if (stream.pending.size() == QUEUE_LENGTH) {
        run_until({&stream, stream.finished + 1});
    }
    Stream::Item item{std::move(run), {after}};
    for (Stream &other : streams) {
        if (other.device == stream.device && other.kind != stream.kind &&
            other.kind != Stream::NON_BLOCKING && stream.kind != Stream::NON_BLOCKING) {
            item.after.push_back(other.end());
        }
    }
    stream.pending.push_back(std::move(item));
    return stream.end();
}

/* The streams take turns at going first. */
inline void run_all(int device) {
    static size_t first;
    first++;
    for (size_t i = 0; i < streams.size(); i++) {
        Stream &stream = streams[(first + i) % streams.size()];
        if (stream.device == device) {
            run_until(stream.end());
        }
    }
}

} // namespace emulator

#endif

"""halfops.torch under Hugging Face's Trainer, Accelerate and Lightning.

Each trains a tiny model with accumulation and clipping. In float32 it must follow torch's
optimizer, and in bfloat16 a resumed run must have the bits of an unbroken one.
"""

import functools

import pytest

import halfops
from oracles import peer

pytestmark = [
    pytest.mark.heavy,
    # The trainers give advice about the machine, and use what torch has deprecated.
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

STEPS, SAVED_AT, ACCUMULATED, BATCH = 4, 2, 2, 2
# With an eps this large, the update shows the scale of the gradients, and so the clipping.
OPTIONS, LIMIT = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}, 0.1


@pytest.fixture
def torch():
    return peer("torch")


def new_model(dtype):
    """Its embedding and its output layer are tied."""
    torch, transformers = peer("torch"), peer("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def examples(count=STEPS * ACCUMULATED * BATCH):
    torch = peer("torch")
    rows = torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def batches():
    """An epoch is as long as the time between checkpoints."""
    return peer("torch").utils.data.DataLoader(examples(SAVED_AT * ACCUMULATED * BATCH), BATCH)


def with_trainer(model, make_optimizer, folder, limit, resume):
    transformers = peer("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_grad_norm=limit or 0,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=examples(),
        optimizer_cls_and_kwargs=(make_optimizer.func, make_optimizer.keywords),
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{SAVED_AT}"))
    return trainer.optimizer.optimizer


def with_accelerate(model, make_optimizer, folder, limit, resume):
    accelerator = peer("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    model, optimizer, loader = accelerator.prepare(
        model, make_optimizer(model.parameters()), batches()
    )
    if resume:
        accelerator.load_state(folder)
    for epoch in range(int(resume), STEPS // SAVED_AT):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if limit and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), limit)
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder)
    return optimizer.optimizer


def with_lightning(model, make_optimizer, folder, limit, resume, precision=None):
    lightning = peer("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.norm_seen = getattr(self.optimizers(), "grad_norm", None)
            return self.model(**batch).loss

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision or ("bf16-true" if model.dtype.itemsize == 2 else "32-true"),
        max_epochs=STEPS // SAVED_AT,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=limit,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, batches(), ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    (optimizer,) = trainer.optimizers
    assert (module.norm_seen is None) == (getattr(optimizer, "grad_norm", None) is None)
    return optimizer


def train(loop, dtype, folder, module=None, limit=LIMIT, resume=False, **options):
    """Returns the weights and the optimizer's state."""
    model = new_model(dtype)
    make_optimizer = functools.partial((module or halfops.torch).AdamW, **OPTIONS, **options)
    optimizer = loop(model, make_optimizer, folder, limit, resume)
    assert type(optimizer) is make_optimizer.func
    assert {state["step"].item() for state in optimizer.state.values()} == {STEPS}
    return model.state_dict(), optimizer.state_dict()["state"]


LOOPS = [with_trainer, with_accelerate, with_lightning]


@pytest.mark.parametrize("loop", LOOPS)
def test_float32_follows_torch_whoever_clips(torch, loop, tmp_path):
    run = functools.partial(train, loop, torch.float32)
    expected = run(tmp_path / "torch", torch.optim)
    close = functools.partial(torch.testing.assert_close, expected=expected, rtol=1e-4, atol=1e-6)
    close(run(tmp_path / "trainer clips"))
    close(run(tmp_path / "halfops clips", limit=None, max_grad_norm=LIMIT))
    with pytest.raises(AssertionError, match="not close"):
        close(run(tmp_path / "unclipped", limit=None))


@pytest.mark.parametrize(
    "options", [{}, {"rounding": "remainder", "state_dtype": "bfloat16"}], ids=["default", "other"]
)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(torch, loop, options, tmp_path):
    unbroken = train(loop, torch.bfloat16, tmp_path, seed=1, **options)
    # The seed, like the rest, must come from the checkpoint.
    resumed = train(loop, torch.bfloat16, tmp_path, resume=True, seed=2)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lightning_clips_under_mixed_precision(torch, dtype, tmp_path):
    loop = functools.partial(with_lightning, precision="bf16-mixed")
    _, states = train(loop, getattr(torch, dtype), tmp_path, betas=(0.0, 0.9))
    last_gradient = torch.cat([state["exp_avg"].flatten() for state in states.values()])
    assert last_gradient.norm().item() == pytest.approx(LIMIT, rel=2**-6)

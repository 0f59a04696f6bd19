"""The `halfops` command, which works on safetensors checkpoints. It has no public Python names."""

__all__: list[str] = []

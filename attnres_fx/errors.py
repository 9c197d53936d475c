"""Every refusal. A message names the cause, then the fix."""


class AttnResError(RuntimeError):
    """Base of every refusal."""


class OptionError(AttnResError, ValueError):
    """An argument is out of range or does not fit the others."""


class TraceError(AttnResError):
    """The model could not be run on the example inputs."""


class ChainError(AttnResError):
    """The model has no residual chain that can be rewritten."""


class AlreadyAppliedError(AttnResError):
    """The model is rewritten already."""


class NotAppliedError(AttnResError):
    """The model has no reads."""


class StreamError(AttnResError):
    """A call took a path on which the rewritten model cannot compute AttnRes."""


class LimitError(AttnResError):
    """The width or the number of sources is past a stated limit."""


class CheckpointError(AttnResError):
    """Saved weights do not fit the model, or cannot be read."""


class PipelineError(AttnResError):
    """The model cannot be split, or run, as asked."""

from tests.loaders.conftest import kinds, reads, speech, speech_copy

__all__ = ["kinds", "reads", "speech", "speech_copy"]

"""Text from language models: `.litertlm` and `.task` bundles, and bare `.tflite` files."""

from .conversation import Chat
from .language_model import LanguageModel, load

__all__ = ["Chat", "LanguageModel", "load"]

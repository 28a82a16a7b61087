"""Takes a trained model elsewhere: a merged transformers model, a GGUF model or a GGUF adapter."""

from fastgrpo.export.run import ExportResult, export_model

__all__ = ["ExportResult", "export_model"]

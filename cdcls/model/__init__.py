"""Backbones, the ViT with its movable CLS token, and exports."""

from cdcls.model.backbone import Architecture, Backbone
from cdcls.model.encoder import Classifier, Encoder, load
from cdcls.model.export import Export, is_export
from cdcls.model.formats import write_export, write_onnx, write_timm
from cdcls.model.loading import load_backbone, load_model
from cdcls.model.tensors import read_tensors, write_tensors
from cdcls.model.vit import ClsViT, build_model, for_evaluation, in_chunks
from cdcls.tokens import random_tokens

__all__ = [
    "Architecture",
    "Backbone",
    "Classifier",
    "ClsViT",
    "Encoder",
    "Export",
    "build_model",
    "for_evaluation",
    "in_chunks",
    "is_export",
    "load",
    "load_backbone",
    "load_model",
    "random_tokens",
    "read_tensors",
    "write_export",
    "write_onnx",
    "write_tensors",
    "write_timm",
]

"""Heads: the ways from support features to a classifier, one to a file."""

from cdcls.adapt.base import Head, head_class, make_head, settings_in_effect

__all__ = ["Head", "head_class", "make_head", "settings_in_effect"]

"""Heads: the ways from support features to a classifier, one to a file."""

from cdcls.adapt.base import Head, make_head, settings_in_effect

__all__ = ["Head", "make_head", "settings_in_effect"]

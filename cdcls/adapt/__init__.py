"""Heads: the ways from support features to a classifier."""

from cdcls.adapt.base import Head, episode_count, make_head, settings_in_effect

__all__ = ["Head", "episode_count", "make_head", "settings_in_effect"]

"""Near copies: one picture that was resized or saved again, or one object in another light."""

from cdcls.data.copies.finding import NearCopies, find_near_copies, survey_near_copies

__all__ = ["NearCopies", "find_near_copies", "survey_near_copies"]

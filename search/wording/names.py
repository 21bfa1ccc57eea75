"""Naming controls and arms, with what each one is where a text first names it."""

CONTROLS = {
    "baseline": "the same training without CD-CLS or any other method",
    "paper": "CD-CLS with the paper's settings",
    "untrained": "the pretrained backbone as it came",
    "tuned": "the starting model, not trained, with the features and head that suit it best",
    "export": "the starting model with the features and head that it was exported with",
    "prototypes": "the starting model with the simplest head, the nearest class mean",
}


class Names:
    """The names in one text. The first time that one is asked for, it comes in quotes and with its meaning."""

    def __init__(self, meanings: dict[str, str]) -> None:
        self._unexplained = dict(meanings)

    def introduce(self, name: str) -> str:
        meaning = self._unexplained.pop(name, None)
        return f"“{name}” ({meaning})" if meaning else name

"""A progress bar for work whose stages are known, but not their lengths."""

from tqdm.auto import tqdm

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"


class Progress:
    """Each stage has a share of the bar. It nears the end of that, and jumps there when done."""

    def __init__(self, is_shown: bool, name: str = "fit") -> None:
        options = {"total": 1.0, "delay": 2, "leave": False, "miniters": 0, "bar_format": _FORMAT}
        self._bar = tqdm(desc=name, disable=not is_shown, **options)
        self._position, self._end, self._pace = 0.0, 0.0, 0.0

    def begin(self, name: str, share: float, evaluations: int) -> None:
        """Start a stage with a ``share`` of what is left, which takes about so many evaluations."""
        self._bar.set_postfix_str(name, refresh=False)
        self._move(self._end)
        self._end, self._pace = self._end + share * (1 - self._end), 2 / (2 + evaluations)

    def count(self) -> None:
        """Take note of an evaluation."""
        self._move(self._position + self._pace * (self._end - self._position))

    def _move(self, position: float) -> None:
        self._bar.update(position - self._position)
        self._position = position

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is None:
            self._move(self._end)
        self._bar.close()

"""Counting passes, with a bar on standard error once a check has run for a while."""

PATIENCE = 2.0  # seconds


class Progress:
    def __init__(self) -> None:
        from tqdm import tqdm  # not needed until a check runs

        self.passes = 0  # the bar stops counting when users turn it off
        self._bar = tqdm(
            desc="Checking for leaks", unit="pass", delay=PATIENCE, mininterval=1, leave=False
        )

    def expect(self, more: int) -> None:
        self._bar.total = self.passes + more

    def tick(self) -> None:
        self.passes += 1
        self._bar.total = max(self._bar.total or 0, self.passes)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()

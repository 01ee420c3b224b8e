"""When the continual mode's next trial is due, by frame number."""

FIRST_WAIT, LONGEST_WAIT = 24, 512  # frames between trials


class Schedule:
    def __init__(self) -> None:
        self.due, self._wait = 0, FIRST_WAIT

    def no_later_than(self, frame: int) -> None:
        self.due = min(self.due, frame)

    def calm_at(self, frame: int) -> None:
        """With no drift in sight, the next one need not wait for the trials that the last one used up."""
        self._wait = FIRST_WAIT
        self.no_later_than(frame + FIRST_WAIT)

    def tried_at(self, frame: int, succeeded: bool) -> None:
        """The wait doubles each time, and grows faster while no trial succeeds."""
        wait = min(self._wait * (1 if succeeded else 4), LONGEST_WAIT)
        self.due, self._wait = frame + wait, 2 * wait

"""Reading the file changes in a box's audit."""


class Changes:
    """The file changes that are new since the last call."""

    def __init__(self, box):
        self.box, self.seen = box, set()

    def __call__(self, script=None):
        if script:
            self.box.run(script).check()
        events = [event for event in self.box.audit().of("file") if "type" in event.detail]
        every = {(event.time, event.detail["op"], event.detail["path"]) for event in events}
        fresh, self.seen = every - self.seen, every
        return sorted(f"{op} {path.removeprefix(self.box.workdir + '/')}" for _, op, path in fresh)

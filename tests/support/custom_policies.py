"""Policies as a user would write them, well or badly."""


class Last:
    def choose(self, request, workers, now):
        return max(workers, key=lambda worker: worker.id)


class Raises:
    def choose(self, request, workers, now):
        raise SystemExit("no idea")


class ReturnsAName:
    def choose(self, request, workers, now):
        return workers[0].id


class EmptiesTheList:
    def choose(self, request, workers, now):
        workers.clear()


class NoMethod:
    pass

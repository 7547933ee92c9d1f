"""Policies as a user would write them, well or badly."""

from coordinator.routing.policies.loading import BuiltInPolicy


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


class ChangesAWorker:
    def choose(self, request, workers, now):
        workers[0].in_flight -= 1
        return workers[0]


class ChangesTheKey:
    def choose(self, request, workers, now):
        request.key.block_hashes.clear()
        request.key.num_tokens = 0
        return workers[0]


class RemembersItsFirstChoice:
    first = None

    def choose(self, request, workers, now):
        self.first = self.first or workers[-1]
        return self.first


class CacheAwareButNeverW0:
    def __init__(self):
        self._cache_aware = BuiltInPolicy("cache_aware")

    def choose(self, request, workers, now):
        return self._cache_aware.choose(request, [worker for worker in workers if worker.id != "w0"], now)

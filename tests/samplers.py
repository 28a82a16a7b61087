"""A base for samplers whose completions a test writes."""

from contextlib import nullcontext

from fastgrpo.backends.sampler import Sampler, WholeRows


def scripted_stream(write, sampling):
    """A stream in which `write(requests)` returns a completion for each of the requests."""

    def finish(requests):
        for request, each in zip(requests, write(requests), strict=True):
            request.add(each.ids, each.logprobs, sampling.version, has_stopped=not each.truncated)

    return nullcontext(WholeRows(10_000, finish))


class Scripted(Sampler):
    def stream(self, sampling):
        return scripted_stream(lambda requests: self.write(requests, sampling), sampling)

    def write(self, requests, sampling):
        raise NotImplementedError

"""Samplers whose completions a test writes, and a way to see what any sampler is asked."""

from contextlib import nullcontext

from fastgrpo.backends.sampler import Sampler, Stream, WholeRows


def scripted_stream(write, sampling):
    """A stream in which `write(requests)` returns a completion for each of the requests."""

    def finish(requests):
        for request, each in zip(requests, write(requests), strict=True):
            request.add(each.ids, each.logprobs, sampling.version)
            request.end(has_stopped=not each.truncated)

    return nullcontext(WholeRows(10_000, finish))


class Scripted(Sampler):
    def stream(self, sampling):
        return scripted_stream(lambda requests: self.write(requests, sampling), sampling)

    def write(self, requests, sampling):
        raise NotImplementedError


def watch_requests(monkeypatch, note):
    """Call `note` with each request that a stream is given."""
    submit = Stream.submit

    def noting(self, requests):
        for request in requests:
            note(request)
            submit(self, [request])

    monkeypatch.setattr(Stream, "submit", noting)

"""A request that the real driver has taken as far as the upstream, so that a test can answer it when it likes."""

from types import coroutine

from keepwarm.engine import Driver, Transport, Whole
from keepwarm.stage.transport import run_now


class Paused(Transport):
    def __init__(self, engine, call):
        self.driver = Driver(engine, call, self)
        self._steps = self.driver.start()
        self._go_on(None)

    def _go_on(self, response):
        wire = self._steps.send(response)
        self.body, self.betas = wire.body, wire.betas

    def __getattr__(self, name):
        return getattr(self.driver.exchange, name)

    @coroutine
    def send(self, wire):
        return (yield wire)

    def for_refreshes(self):
        return lambda wire: Whole(500, b"{}")

    def answer(self, status, body=b"{}", *, closes_with=None):
        """True if the driver wants to send again. A stream stays open if it is incomplete, unless `closes_with`."""
        try:
            self._go_on(Whole.recorded(status, body))
        except StopIteration as done:
            if done.value is None:
                run_now(self.driver.next_chunk())
            if closes_with:
                run_now(self.driver.close(closes_with))
            return False
        return True

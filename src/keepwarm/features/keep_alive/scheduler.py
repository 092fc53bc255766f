"""Refreshing idle prompts just before their cache expires: which are held, and which go next."""

import logging
import threading
from collections import deque
from math import inf

from keepwarm import forks
from keepwarm.errors import StoreError
from keepwarm.features.keep_alive import refresh
from keepwarm.features.keep_alive.held import Held, Idle, unpacked
from keepwarm.features.keep_alive.pacing import EARLIEST_SECONDS, MOST_AT_ONCE, Pace
from keepwarm.features.keep_alive.refresh import Outcome
from keepwarm.labels import stored_labels
from keepwarm.settings import Settings
from keepwarm.stage.services import Services
from keepwarm.stage.transport import Send
from keepwarm.stage.values import Exchange
from keepwarm.store.ledger import Row

log = logging.getLogger("keepwarm")
_WAIT_SECONDS = 0.25
_SURVEY_EVERY_SECONDS = 1
_WARN_EVERY_SECONDS = 60
_WARNINGS = {
    "late": "Keep-alive is falling behind: %d idle prompts were left to expire, since a refresh might have come late.",
    "crowded": "Keep-alive is out of room: %d idle prompts were left to expire, to keep its memory within bounds.",
    "capped": "Keep-alive has reached keep_alive_daily_cap_usd: %d idle prompts were left to expire.",
}


class KeepAlive:
    def __init__(self, services: Services, run: refresh.Run) -> None:
        self._services, self._run = services, run
        self._start_empty()
        forks.in_each_child(self._start_empty)

    def _start_empty(self) -> None:
        """A child leaves its parent's conversations to the parent, or each refresh would be paid for twice."""
        self.held, self._pace = Held(), Pace()
        self._changed = threading.Condition()  # It guards all that is below, too.
        self._heads_under_way: list[int] = []  # one for each refresh that is running
        self._sent = 0
        self._width = 1  # how many may run at once
        self._paused_until: dict[int, float] = {}  # by credential
        self._given_up = dict.fromkeys(_WARNINGS, 0)
        self._warned_at = dict.fromkeys(_WARNINGS, -inf)
        self._one_round = threading.Lock()

    def hand_over(self, services: Services, run: refresh.Run) -> None:
        """Go on under reloaded settings, and let go of the prompts that those do not keep alive."""
        with self._changed:
            self._services, self._run = services, run
            for idle in [idle for idle in self.held.by_key.values() if not self._settings_for(idle.row).keeps_alive]:
                self._let_go(idle)

    def _settings_for(self, row: Row) -> Settings:
        return self._services.settings.for_app(stored_labels(row.labels).get("app"))

    def hold(self, exchange: Exchange, send: Send) -> None:
        """Takes the place of the conversation's earlier request, and of the last request with the same head."""
        if not (exchange.row and refresh.counts(exchange)):
            return
        settings, now = self._settings_for(exchange.row), self._services.clock()
        conversation = refresh.conversation_of(exchange, send, settings)
        head = refresh.head_of(exchange, send, settings, self.held.by_key.get(exchange.row.head))
        with self._changed:
            self.held.drop(exchange.row.conversation)
            if not self._settings_for(exchange.row).keeps_alive:  # They were reloaded while the request ran.
                return
            for idle in filter(None, (conversation, head)):
                if idle.expires > now + self._pace.margin:  # A long reply can use up the whole lifetime.
                    self._given_up["crowded"] += self.held.put(idle)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            try:
                self.refresh_due(stop)
            except StoreError as error:
                log.error("%s", error)
            except Exception:
                log.exception("A fault in keep-alive. Please report it with this traceback.")

    def refresh_due(self, stop: threading.Event | None = None) -> int:
        """Returns how many refreshes the upstream took, once none is due or under way."""
        with self._one_round:
            self._pace.note_look(self._services.clock())
            # A round starts with one, so that a refusal or a slow upstream shows before a crowd is on its way.
            self._width, self._sent = 1, 0
            queue, surveyed_at = deque[Idle](), -inf
            while not (stop and stop.is_set()):
                now = self._services.clock()
                if abs(now - surveyed_at) >= _SURVEY_EVERY_SECONDS:
                    queue, surveyed_at = deque(self._due(now)), now
                    self._warn()
                with self._changed:
                    self._start_some(queue)
                    if not self._heads_under_way:
                        break
                    if not self._changed.wait(_WAIT_SECONDS):
                        self._width = min(2 * self._width, MOST_AT_ONCE)
            self._warn()
            return self._sent

    def _due(self, now: float) -> list[Idle]:
        """In the order to send them: those near their expiry by value, then any that must start early."""
        with self._changed:
            soon = [i for i in self.held.by_key.values() if i.expires - now <= EARLIEST_SECONDS and not i.is_claimed]
            for idle in soon:
                if idle.head_tokens and idle.row.head in self.held.by_key:  # Its head has since become a shared one.
                    idle.tokens_at_risk -= idle.head_tokens
                    idle.head_tokens, idle.appraised_at = 0, -inf
            self._paused_until = {whose: until for whose, until in self._paused_until.items() if until > now}
        lead = self._pace.lead
        if len(soon) <= MOST_AT_ONCE:
            soon = [idle for idle in soon if idle.expires - now <= lead]
        with forks.held_off():
            refresh.appraise(self._services, soon, now)
        with self._changed:
            for idle in soon:
                if idle.gain <= 0 and idle.expires - now <= lead:
                    self._let_go(idle)
        soon = sorted((idle for idle in soon if idle.gain > 0), key=lambda idle: (idle.expires, -idle.gain))
        urgent = sum(idle.expires - now <= lead for idle in soon)
        early = soon[urgent : self._pace.backlog([idle.expires - now for idle in soon])]
        # A head goes last, since the refresh of any conversation that has it renews it too.
        return sorted(soon[:urgent], key=lambda idle: (idle.is_head, -idle.gain)) + early

    def _start_some(self, queue: deque[Idle]) -> None:
        while queue and len(self._heads_under_way) < self._width:
            idle, now = queue[0], self._services.clock()
            if idle.is_head and idle.row.head in self._heads_under_way:
                return
            is_in_time = idle.expires - now >= self._pace.margin
            if is_in_time and not self._pace.has_room(len(self._heads_under_way), idle.expires - now):
                return
            queue.popleft()
            if idle not in self.held:
                continue
            if not (is_in_time or idle.is_head):  # Another refresh may have renewed a head.
                self._let_go(idle, "late")
            elif self._paused_until.get(idle.row.credential, -inf) <= now:
                arguments = (idle, idle.body, idle.is_packed)
                threading.Thread(target=self._refresh, args=arguments, name="keepwarm-refresh", daemon=True).start()
                idle.is_claimed = True
                self._heads_under_way.append(idle.row.head)

    def _refresh(self, idle: Idle, body: bytes, is_packed: bool) -> None:
        began = self._services.clock()
        try:
            outcome = refresh.send(self._services, self._run, idle, unpacked(body, is_packed), self._pace)
        except Exception as error:
            log.warning("A keep-alive refresh failed (%s), so that prompt is left to expire.", type(error).__name__)
            outcome = Outcome("ended")
        with self._changed:
            idle.is_claimed = False
            self._heads_under_way.remove(idle.row.head)
            if outcome.was_taken:
                self._sent += 1
                self._pace.note_refresh(began, self._services.clock())
            if outcome.kind == "refused":
                self._paused_until[idle.row.credential], self._width = self._services.clock() + outcome.wait, 1
            else:
                self._width = min(self._width + 3, MOST_AT_ONCE)
            if outcome.kind not in ("renewed", "refused"):
                self._let_go(idle, outcome.kind)
            self._changed.notify()

    def _let_go(self, idle: Idle, why: str = "") -> None:
        if idle in self.held:
            self.held.drop(idle.key)
            if why in self._given_up:
                self._given_up[why] += 1

    def _warn(self) -> None:
        now = self._services.clock()
        for why, message in _WARNINGS.items():
            if self._given_up[why] and abs(now - self._warned_at[why]) >= _WARN_EVERY_SECONDS:
                with self._changed:
                    count, self._given_up[why], self._warned_at[why] = self._given_up[why], 0, now
                log.warning(message, count)

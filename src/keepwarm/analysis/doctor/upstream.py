"""Sending a trial with the user's own key."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import quote

import anthropic
import httpx2
from msgspec import structs

from keepwarm.analysis.client import upstream_client
from keepwarm.analysis.doctor.trials import Trial, TrialAnswer
from keepwarm.analysis.replies import read_reply
from keepwarm.api.bill import price_reply
from keepwarm.api.codec import encode
from keepwarm.api.profiles import Platform
from keepwarm.api.usage import read_usage
from keepwarm.bedrock.converse import INVOKE_VERSION
from keepwarm.bedrock.replies import InvokeStream
from keepwarm.bedrock.routes import route_of
from keepwarm.bedrock.signing import Signer, without_secrets
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.text import printable, shorten


class TrialSender:
    """Sends trials through the SDK, which retries an overloaded upstream. Making a sender sends nothing."""

    def __init__(self, settings: Settings, model: str) -> None:
        key, token = (os.environ.get(name, "").strip() for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"))
        http, self._signer = upstream_client(settings), None
        is_on_aws = settings.profiles.platforms.get(settings.platform_name, Platform()).aws_service
        if is_on_aws and not (key or token):
            token = os.environ.get("AWS_BEARER_TOKEN_BEDROCK", "").strip()
        if settings.sign or (is_on_aws and not (key or token)):
            key, token, self._signer = "", "replaced-by-a-signature", Signer(settings)
            self._signer.credentials()
            http.event_hooks["request"].append(self._signer.sign_httpx)
        self._settings, self._model, self._secret = settings, model, key or token
        if not (self._secret and self._secret.isascii() and self._secret.isprintable()):
            raise KeepwarmError("Set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN to a key for this upstream.")
        self._client = anthropic.Anthropic(
            base_url=settings.upstream,
            auth_token=self._secret,
            default_headers={"x-api-key": key, "Authorization": anthropic.omit} if key else {},  # type: ignore[dict-item]
            http_client=http,
            timeout=120,
        )

    def send(self, trial: Trial) -> TrialAnswer:
        with self._sent(trial) as answer:
            return answer()

    def send_overlapping(self, streamed: Trial, follower: Trial) -> tuple[TrialAnswer, TrialAnswer]:
        with self._sent(streamed) as answer:
            followed = self.send(follower)
            return answer(), followed

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def without_secrets(self, words: str) -> str:
        words = words.replace(self._secret, "[key]")
        if self._signer:
            words = without_secrets(words.encode(errors="replace"), self._signer.credentials()).decode()
        return words

    @contextmanager
    def _sent(self, trial: Trial) -> Iterator[Callable[[], TrialAnswer]]:
        """It is entered when a stream's headers have come, and gives the function that reads the answer."""
        path, body, betas = self._addressed(trial)
        headers = {"anthropic-beta": ",".join(betas)} if betas else {}
        is_streamed = bool(trial.body.get("stream"))
        try:
            response = self._client.post(
                path, content=encode(body), options={"headers": headers}, cast_to=httpx2.Response, stream=is_streamed
            )
        except anthropic.BadRequestError as error:
            refused = TrialAnswer(refusal=self.without_secrets(error.message))
            yield lambda: refused
            return
        except anthropic.APIError as error:
            raise self._failure(error.message) from error
        with closing(response):
            if "keepwarm-action" in response.headers:
                raise KeepwarmError("That is a keepwarm gateway. Give --upstream the API behind it.")
            yield lambda: self._answer(response, is_streamed=is_streamed)

    def _answer(self, response: httpx2.Response, *, is_streamed: bool) -> TrialAnswer:
        settings = self._settings
        try:
            body = response.read()
            reply = self._from_a_stream(body, response) if is_streamed else response.json()
            answer = TrialAnswer(read_usage(reply["usage"]), reply["content"])
            if answer.usage.prompt > 0 and all(map(_is_a_block, answer.content)):
                paid = price_reply(
                    reply["usage"], self._model, settings.profiles, settings.platform_name, settings.upstream
                )
                return structs.replace(answer, cost_usd=paid.cost_usd)
        except httpx2.HTTPError as error:
            raise self._failure(str(error)) from error
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise KeepwarmError(f"{settings.upstream} did not answer with a message and its usage. Check --upstream.")

    def _from_a_stream(self, stream: bytes, response: httpx2.Response) -> dict[str, Any]:
        """Only the usage of a streamed trial is judged."""
        if route := route_of(response.request.url.path):
            stream = InvokeStream(route, needs_all=True).read(stream)
        return {"usage": read_reply(stream).usage, "content": []}

    def _addressed(self, trial: Trial) -> tuple[str, dict[str, Any], tuple[str, ...]]:
        """Two clouds take the model in the path."""
        body, platform = dict(trial.body), self._settings.platform_name
        if platform == "bedrock-invoke":
            action = "invoke-with-response-stream" if body.pop("stream", False) else "invoke"
            path = f"/model/{quote(self._model, safe=':')}/{action}"
            betas = {"anthropic_beta": trial.betas} if trial.betas else {}
            return path, {**body, **betas, "anthropic_version": INVOKE_VERSION}, ()
        if platform == "vertex" and "/projects/" in self._settings.upstream:
            action = "streamRawPredict" if body.get("stream") else "rawPredict"
            path = f"/publishers/anthropic/models/{quote(self._model, safe='@')}:{action}"
            return path, body | {"anthropic_version": "vertex-2023-10-16"}, trial.betas
        return "/v1/messages", {"model": self._model} | body, trial.betas

    def _failure(self, words: str) -> KeepwarmError:
        cause = shorten(printable(self.without_secrets(words)), 300)
        advice = "Check --upstream, --model and the key, or try again later."
        return KeepwarmError(f"{self._settings.upstream} failed: {cause} {advice}")


def _is_a_block(block: Any) -> bool:
    return isinstance(block["text"] if block["type"] == "text" else block["type"], str)

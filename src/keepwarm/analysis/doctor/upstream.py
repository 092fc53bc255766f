"""Sending a trial with the user's own key."""

import os
from typing import Any
from urllib.parse import quote

import anthropic
import httpx2

from keepwarm.analysis.client import upstream_client
from keepwarm.analysis.doctor.findings import TrialAnswer
from keepwarm.analysis.doctor.trials import Trial
from keepwarm.api.bill import price_reply
from keepwarm.api.codec import encode
from keepwarm.api.profiles import Platform
from keepwarm.api.usage import read_usage
from keepwarm.bedrock.signing import Signer, without_secrets
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.text import printable, shorten


class TrialSender:
    """Sends trials through the SDK, which retries an overloaded upstream. Making a sender sends nothing."""

    def __init__(self, settings: Settings) -> None:
        key, token = (os.environ.get(name, "").strip() for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"))
        http, self._signer = upstream_client(settings), None
        is_on_aws = settings.profiles.platforms.get(settings.platform_name, Platform()).aws_service
        if is_on_aws and not (key or token):
            token = os.environ.get("AWS_BEARER_TOKEN_BEDROCK", "").strip()
        if settings.sign or (is_on_aws and not (key or token)):
            key, token, self._signer = "", "replaced-by-a-signature", Signer(settings)
            self._signer.credentials()
            http.event_hooks["request"].append(self._signer.sign_httpx)
        self._settings, self._secret = settings, key or token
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
        path, body, betas = self._addressed(trial)
        headers = {"anthropic-beta": ",".join(betas)} if betas else {}
        try:
            response = self._client.post(
                path, content=encode(body), options={"headers": headers}, cast_to=httpx2.Response
            )
        except anthropic.BadRequestError as error:
            return TrialAnswer(refusal=self._message(error))
        except anthropic.APIError as error:
            advice = "Check --upstream, --model and the key, or try again later."
            raise KeepwarmError(f"{self._settings.upstream} failed: {self._message(error)} {advice}") from error
        if "keepwarm-action" in response.headers:
            raise KeepwarmError("That is a keepwarm gateway. Give --upstream the API behind it.")
        try:
            message = response.json()
            text = " ".join(block["text"] for block in message["content"] if block["type"] == "text")
            if (usage := read_usage(message["usage"])).prompt > 0:
                settings = self._settings
                paid = price_reply(
                    message["usage"], trial.body["model"], settings.profiles, settings.platform_name, settings.upstream
                )
                return TrialAnswer(usage, text, cost_usd=paid.cost_usd)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise KeepwarmError(f"{self._settings.upstream} did not answer with a message and its usage. Check --upstream.")

    def _addressed(self, trial: Trial) -> tuple[str, dict[str, Any], tuple[str, ...]]:
        """Two clouds take the model in the path."""
        body, platform = dict(trial.body), self._settings.platform_name
        if platform == "bedrock-invoke":
            path = f"/model/{quote(body.pop('model'), safe=':')}/invoke"
            betas = {"anthropic_beta": trial.betas} if trial.betas else {}
            return path, {**body, **betas, "anthropic_version": "bedrock-2023-05-31"}, ()
        if platform == "vertex" and "/projects/" in self._settings.upstream:
            path = f"/publishers/anthropic/models/{quote(body.pop('model'), safe='@')}:rawPredict"
            return path, body | {"anthropic_version": "vertex-2023-10-16"}, trial.betas
        return "/v1/messages", body, trial.betas

    def _message(self, error: anthropic.APIError) -> str:
        words = error.message.replace(self._secret, "[key]")
        if self._signer:
            words = without_secrets(words.encode(errors="replace"), self._signer.credentials()).decode()
        return shorten(printable(words), 300)

"""The forms that an operator posts. Each carries a token that ties it to the session, against cross-site requests."""

from typing import Any, Self, get_args

from aiohttp import web
from aiohttp_session import get_session
from multidict import MultiDict
from wtforms import Form, StringField
from wtforms.csrf.session import SessionCSRF
from wtforms.validators import AnyOf, DataRequired, Length

from keepwarm.analysis.tool_decisions import Verb
from keepwarm.web.access import Denied

MAX_REASON = 2000  # characters, which is what the log keeps


class _Posted(MultiDict[str]):
    """WTForms knows this method by another name."""

    def getlist(self, name: str) -> list[str]:
        return self.getall(name, [])


class SessionForm(Form):
    class Meta:
        csrf = True
        csrf_class = SessionCSRF
        csrf_secret = b"keepwarm"  # The secret that counts is the random one in the encrypted session.
        csrf_time_limit = None  # The session has its own.

    @classmethod
    async def posted_in(cls, request: web.Request) -> Self:
        try:
            fields = _Posted((name, value) for name, value in (await request.post()).items() if isinstance(value, str))
        except (ValueError, LookupError) as error:
            raise Denied(400, "The form could not be read. It must be sent in UTF-8.") from error
        form = cls(fields, meta={"csrf_context": await get_session(request)})
        form.validate()
        if "csrf_token" in form.errors:
            raise Denied(403, "The form is not from this session, so nothing was done. Reload its page and try again.")
        return form

    @property
    def problems(self) -> str:
        return " ".join(str(message) for field in self for message in field.errors)


class LoginForm(SessionForm):
    token = StringField(default="")
    next = StringField(default="")


class DecisionForm(SessionForm):
    verb = StringField(validators=[AnyOf(get_args(Verb), "Choose to approve, reject or roll back.")])
    digest = StringField(default="", validators=[DataRequired("The form names no digest.")])
    revision = StringField(default="", validators=[DataRequired("The form does not say what was shown.")])
    app = StringField(default="")
    reason = StringField(
        validators=[
            DataRequired("Give a reason, for the log."),
            Length(max=MAX_REASON, message=f"Keep the reason to {MAX_REASON:,} characters."),
        ]
    )


async def csrf_field(request: web.Request) -> Any:
    """The hidden field that every form needs, as HTML."""
    return SessionForm(meta={"csrf_context": await get_session(request)})["csrf_token"](id=False)

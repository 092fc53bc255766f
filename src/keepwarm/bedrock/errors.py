"""AWS's errors: a name in a header, by which its SDKs decide whether to retry, and a body with only a message."""

from keepwarm.api.codec import encode

TYPE_HEADER = "x-amzn-errortype"
_NAMES = {
    400: "ValidationException",
    401: "AccessDeniedException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "RequestTimeoutException",
    413: "ValidationException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
    529: "ServiceUnavailableException",
}


def exception_name(status: int) -> str:
    return _NAMES.get(status, "InternalServerException" if status >= 500 else "ValidationException")


def exception_body(message: str) -> bytes:
    return encode({"message": message})

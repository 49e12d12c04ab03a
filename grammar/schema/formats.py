"""The string formats that are enforced, as whole-text regexes. Any other format only annotates."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(\.\d{{1,9}})?([Zz]|[+-]{_HOUR_MINUTE})"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_GROUP = "[0-9a-fA-F]{1,4}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)),
        *(f"{_groups(n)}::({_GROUP}:){{0,{5 - n}}}{_IPV4}" for n in range(6)),
    ]
)
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _uri_char(extra: str) -> str:
    return rf"([\w.~!$&'()*+,;={extra}-]|%[0-9a-fA-F]{{2}})"


_PATH = f"{_uri_char(':@/')}*"
_AUTHORITY = rf"//({_uri_char(':')}*@)?(\[({_IPV6})\]|{_uri_char('')}*)(:\d*)?(/{_PATH})?"
_QUERY = rf"(\?{_uri_char(':@/?')}*)?(#{_uri_char(':@/?')}*)?"
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}|/?({_uri_char(':@')}{_PATH})?){_QUERY}"
_RELATIVE = rf"({_AUTHORITY}|/({_uri_char(':@')}{_PATH})?|{_uri_char('@')}+(/{_PATH})?)?{_QUERY}"

_REFERENCE = f"{_URI}|{_RELATIVE}"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*"
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_POINTER = "(/([^~/]|~[01])*)*"
_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,3}|\*)?"


def _international(uri: str) -> str:
    return uri.replace(r"[\w.~", r"[\xa0-\ud7ff\w.~")


def _regex(depth: int) -> str:
    """Regexes whose groups nest at most `depth` deep, and whose ranges are plainly in order."""
    escape = r"\\[dDwWsSnrt^$\\.*+?()[\]{}|/]"
    member = rf"[^\\[\]^-]|{escape}|a-[a-z]|A-[A-Z]|0-\d|1-[1-9]"
    group = rf"|\((\?:)?{_regex(depth - 1)}\)" if depth else ""
    atom = rf"[^^$\\*+?()[\]{{}}|]|{escape}|\[\^?({member})+-?\]{group}"
    counts = "|".join(rf"{low},[{max(low, 1)}-9]" for low in range(10))
    return rf"(({atom})(([*+?]|\{{(\d{{1,3}},?|{counts}|\d,[1-9]\d\d?)\}})\??)?|[|^$])*"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P(\d+W|{_CLOCK_SPAN}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": _URI,
    "uri-reference": _REFERENCE,
    "iri": _international(_URI),
    "iri-reference": _international(_REFERENCE),
    "uri-template": rf"({_uri_char(':@/?#')}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    "regex": _regex(3),
}

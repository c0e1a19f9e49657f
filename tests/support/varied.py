"""A service with many kinds of argument. Its functions never raise, so a fault is gatepost's."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import BaseModel, Field, HttpUrl, SecretStr

from gatepost import (
    A2a,
    Console,
    File,
    Mcp,
    Message,
    Rest,
    Service,
    Work,
    anyone,
    caller_is,
    role,
    signed_in,
)


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Line(BaseModel):
    size: Size
    count: Annotated[int, Field(ge=1, le=99)] = 1


class Tree(BaseModel):
    children: list["Tree"] = []


class Parcel(BaseModel):
    town: str
    kilos: int = 1
    price: Decimal | None = None


class Echo(BaseModel):
    """A model, as schemathesis misreads the schema of a tuple in a reply."""

    whole: int = 0
    real: float = 0
    exact: Decimal | None = None
    day: date | None = None
    moment: datetime | None = None
    hour: time | None = None
    span: timedelta | None = None
    lines: list[Line] = []
    tree: Tree | None = None
    counts: dict[str, int] | None = None
    tags: set[str] | None = None
    anything: Any = None
    key: UUID | None = None
    link: HttpUrl | None = None


def make_service():
    # Where there is a fallback, a sentence is read only if it fits word for word.
    entrances = [Mcp(), A2a(fallback="chat"), A2a("/talk"), Rest(), Console()]
    service = Service("Varied", entrances=entrances)

    @service.action(allow=signed_in, read_only=True, phrases=["add {whole} and {real} to {exact}"])
    async def numbers(whole: int, real: float = 0, exact: Decimal | None = None) -> Echo:
        return Echo(whole=whole, real=real, exact=exact)

    @service.action(
        allow=signed_in, read_only=True, phrases=["plan {day} at {hour} from {moment} for {span}"]
    )
    async def times(day: date, moment: datetime, hour: time, span: timedelta) -> Echo:
        return Echo(day=day, moment=moment, hour=hour, span=span)

    @service.action(allow=role("USER"))
    async def shapes(
        lines: list[Line],
        tree: Tree | None = None,
        counts: dict[str, int] | None = None,
        tags: set[str] | None = None,
        pair: tuple[int, bool] = (0, False),
        anything: Any = None,
    ) -> Echo:
        return Echo(lines=lines, tree=tree, counts=counts, tags=tags, anything=[pair, anything])

    @service.action(allow=caller_is("owner") | role("USER"))
    def texts(owner: str, pin: SecretStr, key: UUID, link: HttpUrl, file: File) -> Echo:
        return Echo(key=key, link=link, anything=[owner, file.name])

    @service.action(allow=anyone, phrases=["book {seats} {size} seats on {day} for {name}"])
    async def book(seats: int, size: Size, day: date, name: str) -> str:
        return name

    @service.action(allow=signed_in, background=True)
    async def post(work: Work, note: str = "") -> Parcel | None:
        work.log(note)
        work.progress(1, 2, note)
        return await work.ask("Where to?", Parcel)

    @service.action(allow=signed_in, approve_by=role("MANAGER"), phrases=["refund {amount}"])
    async def refund(amount: Decimal, note: str = "") -> str:
        return note

    @service.action(allow=signed_in)
    async def chat(message: Message) -> str:
        return message.text

    @service.resource("notes://{owner}/{page}", allow=signed_in, complete={"owner": ["meg"]})
    async def note(owner: str, page: int) -> str:
        return owner

    @service.prompt(allow=signed_in)
    async def review(text: str, tone: Literal["kind", "blunt"] = "kind", words: int = 9) -> str:
        return text

    return service

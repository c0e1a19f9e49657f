"""FastAPI with no middleware, and a declared result so that pydantic writes the JSON."""

from fastapi import FastAPI
from pydantic import BaseModel


class Numbers(BaseModel):
    a: int
    b: int


class Sum(BaseModel):
    result: int


def app():
    api = FastAPI()

    @api.post("/api/actions/add")
    async def add(numbers: Numbers) -> Sum:
        return Sum(result=numbers.a + numbers.b)

    @api.post("/api/actions/add_sync")
    def add_sync(numbers: Numbers) -> Sum:
        return Sum(result=numbers.a + numbers.b)

    return api

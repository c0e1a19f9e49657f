"""Looking into the store behind the product's back, on whichever engine the test runs."""

import os
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest

on_each_database = pytest.mark.usefixtures("each_database")


def on_postgres():
    return "GATEPOST_DATABASE_URL" in os.environ


def sql(statement, *values):
    if on_postgres():
        with psycopg.connect(os.environ["GATEPOST_DATABASE_URL"]) as database:
            cursor = database.execute(statement.replace("%", "%%").replace("?", "%s"), values)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(".gatepost/gatepost.db")) as database, database:
        return database.execute(statement, values).fetchall()


@contextmanager
def tasks_locked():
    """Writes to tasks wait, as on a slow disk. Reads go on."""
    if on_postgres():
        with psycopg.connect(os.environ["GATEPOST_DATABASE_URL"]) as database:
            database.execute("LOCK TABLE tasks IN EXCLUSIVE MODE")
            yield
    else:
        with closing(sqlite3.connect(".gatepost/gatepost.db")) as database, database:
            database.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def tasks_unwritable(columns="envelope, signal, leased_until"):
    """Changes to those fail with the kind of error that a full disk gives."""
    trigger = f"CREATE TRIGGER broken BEFORE UPDATE OF {columns} ON tasks FOR EACH ROW"
    if on_postgres():
        body = "BEGIN RAISE disk_full; END"
        sql(f"CREATE FUNCTION fail() RETURNS trigger AS '{body}' LANGUAGE plpgsql")
        sql(f"{trigger} EXECUTE FUNCTION fail()")
    else:
        sql(f"{trigger} BEGIN SELECT json('not JSON'); END")
    yield
    sql("DROP FUNCTION fail CASCADE" if on_postgres() else "DROP TRIGGER broken")


def stored_bytes():
    if not on_postgres():
        return b"".join(path.read_bytes() for path in Path(".gatepost").glob("gatepost.db*"))
    tables = sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
    values = [value for (name,) in tables for row in sql(f"SELECT * FROM {name}") for value in row]
    return b" ".join(value if isinstance(value, bytes) else str(value).encode() for value in values)

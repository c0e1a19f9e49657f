"""Generated and brought secrets, their versions and their health."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.store import on_each_database

pytestmark = on_each_database


def test_a_generated_secret_is_renewed_once_when_many_read_it_after_expiry(clock, vault):
    app = vault.enrol()
    first = app.get().json()
    assert first.keys() >= {"appId", "secretValue", "version", "createdAt", "expiresAt"}
    assert (first["version"], first["expiresAt"][:16]) == (1, "2027-01-04T13:00")
    assert app.value() == first["secretValue"]

    clock.shift(3610)
    health = app.admin("GET", "/health")
    assert first["secretValue"] not in health.text
    assert (health.json()["isExpired"], health.json()["expiresInSeconds"]) == (True, 0)
    assert (health.json()["ageSeconds"] >= 3610, health.json()["version"]) == (True, 1)

    app.renew()
    with ThreadPoolExecutor(24) as pool:
        read = list(pool.map(lambda _: app.get().json(), range(24)))
    [(value, version)] = {(reply["secretValue"], reply["version"]) for reply in read}
    assert (value != first["secretValue"], version) == (True, 2)
    assert app.accepts(first["secretValue"])
    assert not app.admin("GET", "/health").json()["isExpired"]


def test_a_long_expired_value_is_not_revived_by_its_renewal(clock, vault):
    app = vault.enrol()
    old = app.value()
    clock.shift(3600 + 301)
    app.renew()
    assert not app.accepts(old)
    assert app.accepts(app.value())
    assert not app.accepts(old)


def test_rotation_has_an_overlap_and_never_shows_a_value(clock, vault):
    app = vault.enrol()
    old, rotated, new = app.value(), app.post("rotate"), app.value()
    assert (old in rotated.text, new in rotated.text, rotated.json()["version"]) == (
        False,
        False,
        2,
    )
    assert app.post("verify", secretValue=old).json() == {"valid": True, "version": 1}
    assert app.post("verify", secretValue=new).json() == {"valid": True, "version": 2}
    assert app.post("verify", secretValue=new[:-1]).json() == {"valid": False, "version": None}
    clock.shift(301)
    assert [app.accepts(old), app.accepts(new)] == [False, True]
    app.post("rotate", overlapSeconds=0)
    assert not app.accepts(new)


def test_of_many_rotations_that_expect_one_version_one_happens(vault):
    app = vault.enrol()
    with ThreadPoolExecutor(8) as pool:
        tries = list(pool.map(lambda _: app.post("rotate", expectedVersion=1), range(8)))
    assert sorted(reply.status_code for reply in tries) == [200] + [409] * 7
    assert app.get().json()["version"] == 2


def test_readers_are_served_throughout_rotations(vault):
    app = vault.enrol()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: app.get() if n % 4 else app.post("rotate"), range(120)))
    assert {reply.status_code for reply in replies} == {200}
    read = {
        (r.json()["version"], r.json()["secretValue"]) for r in replies if "secretValue" in r.text
    }
    assert len(read) == len(dict(read))


@pytest.mark.parametrize("value", ["sk_live_1", " pässwörd 🔑 ", "-----A-----\r\nB\n", "0", "a\0b"])
def test_a_brought_secret_comes_back_whole_and_is_never_replaced(clock, vault, value):
    app = vault.enrol()
    stored = app.admin("PUT", "/secrets/stripe", secretValue=value)
    assert (stored.json()["version"], stored.json()["expiresAt"]) == (1, None)
    clock.shift(365 * 24 * 3600)
    app.renew()
    assert app.post("rotate", name="stripe").status_code == 409
    assert vault.tool("rotateSecret", appId="pay", name="stripe")["isError"]
    assert app.value(name="stripe") == value != app.value()
    app.admin("PUT", "/secrets/stripe", secretValue="next", expectedVersion=1)
    assert [app.value(name="stripe"), app.accepts(value, name="stripe")] == ["next", True]


def test_a_named_secret_can_be_generated_with_its_own_lifetime_and_removed(clock, vault):
    app = vault.enrol()
    app.admin("PUT", "/secrets/db", generate=True, lifetimeSeconds=60)
    first, default = app.value(name="db"), app.value()
    clock.shift(61)
    assert (app.value(name="db") != first, app.value()) == (True, default)
    assert app.admin("DELETE", "/secrets/db").status_code == 204
    assert app.get(name="db").status_code == 404


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("api", {"overlapSeconds": 1}, 422),
        ("api", {"secretvalue": "x"}, 422),
        ("api", {"secretValue": ""}, 422),
        ("api", {"secretValue": 7}, 422),
        ("api", {"secretValue": "x" * 70_000}, 422),
        ("api", {"secretValue": "x", "generate": True}, 422),
        ("api", {"secretValue": "x", "lifetimeSeconds": 5}, 422),
        ("api", {"secretValue": "x", "expectedVersion": 0}, 409),
        ("API", {"secretValue": "x"}, 409),
        ("api%20", {"secretValue": "x"}, 422),
    ],
)
def test_a_mistaken_put_changes_nothing(vault, name, body, status):
    app = vault.enrol()
    app.admin("PUT", "/secrets/api", secretValue="kept")
    assert app.admin("PUT", f"/secrets/{name}", **body).status_code == status
    assert app.admin("PUT", "/secrets/api?secretValue=x", generate=False).status_code == 422
    assert app.value(name="api") == "kept"
    assert app.admin("GET").json()["secrets"] == ["default", "api"]

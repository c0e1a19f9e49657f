"""Waiting on a task, as a REST client does."""

from support.processes import eventually


def reaching(http, place, state, headers=None):
    return eventually(
        lambda: (task := http.get(place, headers=headers).json())["state"] == state and task
    )

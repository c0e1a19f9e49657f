"""Gatepost, with a rule and a limit on every action. Audit is always on."""

from gatepost import Service, role

GUARDED = {"allow": role("USER"), "limit": "1000000/minute"}


def declare(service, others, hidden):
    @service.action(**GUARDED, read_only=True)
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @service.action(**GUARDED)
    async def change(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @service.action(**GUARDED, read_only=True)
    def add_sync(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    for number in range(others):
        service.action(**GUARDED, name=f"tool_{number}")(add)
    for number in range(hidden):
        service.action(allow=role("ADMIN"), name=f"hidden_{number}")(add)
    return service


def few():
    return declare(Service("Benchmark"), 0, 0)


def ten():
    return declare(Service("Benchmark"), 7, 0)


def many():
    return declare(Service("Benchmark"), 997, 100)

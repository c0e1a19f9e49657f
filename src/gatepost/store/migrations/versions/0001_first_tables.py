"""The store's key, users, keys, tasks, webhooks, approvals, records, audit log and notices."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_Key = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "store_key",
        sa.Column("store_id", _Key, primary_key=True),
        sa.Column("wrapped", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "users",
        sa.Column("name", _Key, primary_key=True),
        sa.Column("password_hash", sa.Text, nullable=False),
        sa.Column("roles", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("disabled_at", sa.BigInteger),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", _Key, primary_key=True),
        sa.Column("name", _Key, nullable=False, index=True),
        sa.Column("key_hash", sa.Text, nullable=False),
        sa.Column("roles", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.BigInteger),
        sa.Column("revoked_at", sa.BigInteger),
    )
    op.create_table(
        "tasks",
        sa.Column("service", _Key, primary_key=True),
        sa.Column("owner", _Key, primary_key=True),
        sa.Column("id", _Key, primary_key=True),
        sa.Column("step", sa.BigInteger, nullable=False),
        sa.Column("context_id", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("updated_at", sa.BigInteger, nullable=False),
        sa.Column("leased_until", sa.BigInteger),
        sa.Column("expires_at", sa.BigInteger, nullable=False, index=True),
        sa.Column("envelope", sa.LargeBinary, nullable=False),
        sa.Column("signal", sa.LargeBinary),
        sa.Index("ix_tasks_by_owner", "service", "owner", "updated_at"),
        sa.Index("ix_tasks_by_lease", "service", "leased_until"),
    )
    op.create_table(
        "webhooks",
        sa.Column("service", _Key, primary_key=True),
        sa.Column("owner", _Key, primary_key=True),
        sa.Column("task_id", _Key, primary_key=True),
        sa.Column("id", _Key, primary_key=True),
        sa.Column("envelope", sa.LargeBinary, nullable=False),
        sa.Column("due_at", sa.BigInteger),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Index("ix_webhooks_by_due", "service", "due_at"),
    )
    op.create_table(
        "approvals",
        sa.Column("service", _Key, primary_key=True),
        sa.Column("id", _Key, primary_key=True),
        sa.Column("owner", _Key, nullable=False),
        sa.Column("task_id", _Key, nullable=False),
        sa.Column("expires_at", sa.BigInteger, nullable=False),
        sa.Column("repeat_key", sa.Text, index=True, unique=True),
        sa.Column("announce_at", sa.BigInteger),
        sa.Column("failures", sa.Integer, nullable=False),
    )
    op.create_table(
        "records",
        sa.Column("key", _Key, primary_key=True),
        sa.Column("envelope", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "audit",
        sa.Column("id", _Serial, primary_key=True),
        sa.Column("chain", _Key, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("time", sa.BigInteger, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("caller", sa.Text, nullable=False),
        sa.Column("issuer", sa.Text, nullable=False),
        sa.Column("address", sa.Text, nullable=False),
        sa.Column("via", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("arguments", sa.Text),
        sa.Column("reference", sa.Text, nullable=False),
        sa.Column("count", sa.Integer, nullable=False),
        sa.Column("mac", sa.Text, nullable=False),
        sa.UniqueConstraint("chain", "position", name="uq_audit_chain_position"),
    )
    op.create_table(
        "audit_chains",
        sa.Column("chain", _Key, primary_key=True),
        sa.Column("start", sa.Text, nullable=False),
        sa.Column("head", sa.Text, nullable=False),
    )
    op.create_table(
        "notices",
        sa.Column("id", _Serial, primary_key=True),
        sa.Column("service", sa.Text, nullable=False),
        sa.Column("recipient", sa.Text, nullable=False),
        sa.Column("time", sa.BigInteger, nullable=False),
        sa.Column("envelope", sa.LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )

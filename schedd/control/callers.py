"""The identity of a caller, and Maui's roles."""

import os
from enum import IntEnum
from typing import NamedTuple

from schedd.config.settings import Config


class Role(IntEnum):
    """Each role has the permissions of all lower ones."""

    ANYONE = 0
    VIEWER = 1
    OPERATOR = 2
    ADMIN = 3

    @property
    def description(self) -> str:
        return ("anyone", "a viewer (ADMIN3)", "an operator (ADMIN2)", "an admin (ADMIN1)")[self]


class Caller(NamedTuple):
    user: str
    """Empty over HTTP, which has no authentication."""
    role: Role
    uid: int | None = None
    group: str = ""

    @classmethod
    def from_http(cls, config: Config) -> Caller:
        return cls("", Role[config.http.role.upper()])

    @classmethod
    def from_peer(cls, uid: int, user: str, group: str, config: Config) -> Caller:
        """Return the caller for a client of the control socket, with the role that `config.access` grants."""
        access = config.access
        if uid in (0, os.geteuid()) or user in access.admins:
            role = Role.ADMIN
        elif user in access.operators:
            role = Role.OPERATOR
        elif user in access.viewers or "ALL" in access.viewers:
            role = Role.VIEWER
        else:
            role = Role.ANYONE
        return cls(user, role, uid, group)

    def is_user(self, user: str) -> bool:
        return bool(user) and user == self.user

    def can_view_details(self, user: str) -> bool:
        """Return whether this caller may see the names, accounts and reasons of the jobs of `user`."""
        return self.role >= Role.VIEWER or self.is_user(user)

    def format_denial(self, operation: str, role: Role, *, or_owner: bool = False) -> str:
        """Return the error message for an `operation` that requires `role`."""
        subject = f"user {self.user}" if self.user else "a caller over HTTP"
        required = f"the job's owner or {role.description}" if or_owner else role.description
        hint = "" if self.user or role > Role.VIEWER else '; the setting http.role = "viewer" allows it'
        return f"{subject} is not authorized to {operation}: that takes {required}{hint}"

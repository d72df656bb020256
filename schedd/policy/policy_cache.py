"""A cache of effective policies. Users and groups that no setting names differ only in name, so they share the work."""

from schedd.config.settings import Config
from schedd.model.cluster import Cluster
from schedd.model.jobs import JobCredentials
from schedd.policy.effective import EffectivePolicy, resolve_policy
from schedd.policy.eligibility.limit_rules import LimitRule, LimitScope


class PolicyCache(dict[JobCredentials, EffectivePolicy]):
    def __init__(self, config: Config, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        limits = (*cluster.limits, *(limit for queue in cluster.queues.values() for limit in queue.limits))
        self._configured_names = {"", *config.users, *config.groups, *(limit.name for limit in limits)}
        self._templates: dict[tuple[str | None, ...], EffectivePolicy] = {}
        """The first policy resolved for each set of credentials, with None for a name that is not configured."""

    def __missing__(self, credentials: JobCredentials) -> EffectivePolicy:
        user, group, *others = credentials
        key = *(name if name in self._configured_names else None for name in (user, group)), *others
        if (template := self._templates.get(key)) is None:
            policy = self._templates[key] = resolve_policy(credentials, self._config, self._cluster)
        else:
            policy = _copy_for_credentials(template, credentials)
        self[credentials] = policy
        return policy


def _copy_for_credentials(template: EffectivePolicy, credentials: JobCredentials) -> EffectivePolicy:
    """Return `template` with the user and the group of `credentials`."""
    names = {"user": credentials.user, "group": credentials.group}

    def rename_scope(rule: LimitRule) -> LimitRule:
        kind, entity_type, name, queue = rule.scope
        return LimitRule(LimitScope(kind, entity_type, names.get(entity_type, name), queue), *rule[1:])

    return template._replace(
        job_credentials=credentials,
        credentials={credential: names.get(credential, name) for credential, name in template.credentials.items()},
        limits=tuple(map(rename_scope, template.limits)),
        idle_limits=tuple(map(rename_scope, template.idle_limits)),
        job_limits=tuple(map(rename_scope, template.job_limits)),
    )

from tests.support.daemon import one_rig, openpbs_rig, rig, torque_rig

__all__ = ["one_rig", "openpbs_rig", "rig", "torque_rig"]

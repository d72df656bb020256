"""Independent checks of a plan's actions before they are sent."""

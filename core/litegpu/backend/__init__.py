"""What plugins implement, and how they are found and chosen. Plugins import it from `litegpu.plugin`."""

"""The three ways to drive the one runtime. Each only translates the log into its own messages."""

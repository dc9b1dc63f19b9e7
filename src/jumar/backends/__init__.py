"""The built-in back ends. All code that knows a kind of device lives here."""

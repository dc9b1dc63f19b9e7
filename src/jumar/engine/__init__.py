"""The engine's loop, scheduling and KV blocks. Integers in and out; nothing here touches text or a tensor."""

"""Requests, scheduling and the KV block pool. Integers in and out; nothing here touches a tensor."""

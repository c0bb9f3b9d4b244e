"""A private channel into the process that holds an engine's model.

An empty `/update_weights_from_tensor` makes the engine call `inside.visit` on its model thread. That connects to a
Unix socket, where the caller (`outside`) waits, and follows its commands until it hangs up. So all buckets of a sync
take one HTTP request, what arrived can be read back, and nothing that comes over HTTP is ever loaded.
Each rank of an engine has a door of its own.
"""

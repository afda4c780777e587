// Package arrowio reads and writes the batches of an Arrow IPC file whose columns are integers,
// strings and dictionaries of strings. It stands in for the Arrow library's ipc package in two places.
//
// That reader allocates whatever a length asks for, and panics on offsets. Scanner checks each length
// against a limit, and against the bytes that are really there, before it allocates.
//
// That reader and writer also make a new zstd coder and new buffers for every batch: over a kilobyte
// of garbage for each row of a trace. Scanner and Writer reuse theirs. The library still encodes the
// schema and the dictionaries.
package arrowio

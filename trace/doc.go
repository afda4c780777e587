// Package trace defines the events of a recording, and writes and reads the Arrow IPC file that
// holds them. docs/format.md describes the file.
//
// A Writer ends every batch with a seal: a row that holds a checksum of the rows since the previous
// one. A Reader hands out rows only once their seal has matched. These invariants hold throughout:
//
//  1. Seq counts rows from 0 with no hole. Otherwise a batch that was lost whole would go unnoticed.
//  2. A seal covers values, not bytes. Otherwise a trace that another Arrow library rewrote, with other
//     compression or batch sizes, would look damaged.
//  3. Only the end row makes a trace complete. The footer is never read, so a file that was cut, or is
//     still being written, is read in the same way as a finished one.
//  4. A checkpoint row is alone in its batch with a seal. Otherwise finding checkpoints would take
//     decoding every batch.
//  5. Kinds and columns are only ever appended, and a reader passes over those that it does not know.
//     Otherwise every addition would need a new Version.
package trace

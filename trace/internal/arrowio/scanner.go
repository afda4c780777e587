package arrowio

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// The limits, in bytes.
const (
	MaxMetadata = 1 << 20   // of one message
	MaxBatch    = 512 << 20 // of one batch, both as stored and decompressed
)

const (
	fileMagic    = "ARROW1\x00\x00"
	continuation = "\xff\xff\xff\xff"
)

// Numbers from Arrow's Message.fbs.
const (
	messageVersion, messageHeaderTag, messageHeader, messageBodyLength = 0, 1, 2, 3
	tagSchema, tagDictionary, tagBatch                                 = 1, 2, 3
	dictionaryID, dictionaryData, dictionaryIsDelta                    = 0, 1, 2
)

// HeadLength is how many of a file's first bytes Recognize needs.
const HeadLength = len(fileMagic)

// Recognize says whether head can be the start of an Arrow IPC file or stream.
func Recognize(head []byte) bool {
	head = head[:min(len(head), HeadLength)]
	return bytes.HasPrefix(head, []byte(continuation)) || len(head) > 0 && bytes.HasPrefix([]byte(fileMagic), head)
}

// Scanner reads one message after another.
type Scanner struct {
	in       io.Reader
	offset   int64
	unread   int64 // of the current message's body
	metadata []byte
}

// NewScanner reads the schema from the start of in. If in is an io.Seeker, the bodies that are not
// asked for are not read.
func NewScanner(in io.Reader) (*Scanner, *Schema, error) {
	s := &Scanner{in: in}
	tag, header, err := s.message()
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return nil, nil, err
	}
	if tag != tagSchema {
		return nil, nil, errors.New("it does not begin with a schema")
	}
	schema, err := parseSchema(header)
	return s, schema, err
}

// Offset returns the position in the file after the current message.
func (s *Scanner) Offset() int64 { return s.offset + s.unread }

// Next reads the header of the next batch or dictionary into b. It returns io.EOF where the input
// ends between two messages, and io.ErrUnexpectedEOF where it ends inside one.
func (s *Scanner) Next(b *Batch) (err error) {
	defer guard(&err)
	b.Offset = s.Offset()
	tag, header, err := s.message()
	if err != nil {
		return err
	}
	b.IsDictionary = tag == tagDictionary
	if b.IsDictionary {
		b.Dictionary, b.IsDelta = header.int64(dictionaryID), header.uint8(dictionaryIsDelta) != 0
		header, _ = header.child(dictionaryData)
	} else if tag != tagBatch {
		return errMetadata
	}
	return b.parse(header)
}

// ReadBody reads the body of the batch whose header Next has just read.
func (s *Scanner) ReadBody(b *Batch) (err error) {
	b.body, err = s.read(b.body, int(s.unread))
	s.unread = 0
	return err
}

// SkipTo makes the message at offset the next one. It must not lie before Offset.
func (s *Scanner) SkipTo(offset int64) { s.unread = offset - s.offset }

func (s *Scanner) skip() (err error) {
	if seeker, ok := s.in.(io.Seeker); ok {
		_, err = seeker.Seek(s.unread, io.SeekCurrent)
	} else if _, err = io.CopyN(io.Discard, s.in, s.unread); errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	s.offset, s.unread = s.Offset(), 0
	return err
}

func (s *Scanner) message() (tag uint8, header table, err error) {
	defer guard(&err)
	length, err := s.metadataLength()
	if err != nil {
		return 0, table{}, err
	}
	if s.metadata, err = s.read(s.metadata, length); err != nil {
		return 0, table{}, err
	}
	message := root(s.metadata)
	body := message.int64(messageBodyLength)
	if body < 0 || body > MaxBatch {
		return 0, table{}, errTooLarge
	}
	s.unread = body
	header, _ = message.child(messageHeader)
	return message.uint8(messageHeaderTag), header, nil
}

func (s *Scanner) metadataLength() (int, error) {
	if err := s.skip(); err != nil {
		return 0, err
	}
	var prefix [8]byte
	n, err := io.ReadFull(s.in, prefix[:])
	s.offset += int64(n)
	if err != nil {
		return 0, err
	}
	// Writers pad a file's magic to their alignment, which is at most 64 bytes.
	if s.offset == 8 && string(prefix[:]) == fileMagic || s.offset <= 64 && prefix == [8]byte{} {
		return s.metadataLength()
	}
	if string(prefix[:4]) != continuation {
		return 0, errors.New("no message begins where one should")
	}
	length := binary.LittleEndian.Uint32(prefix[4:])
	if length == 0 {
		return 0, io.EOF
	}
	if length > MaxMetadata {
		return 0, fmt.Errorf("a message claims %d bytes of metadata, and the limit is %d", length, MaxMetadata)
	}
	return int(length), nil
}

// read fills buffer with n bytes. It grows only as fast as bytes arrive, so a false length costs
// no more memory than the file's size warrants.
func (s *Scanner) read(buffer []byte, n int) ([]byte, error) {
	const firstStep = 1 << 20
	buffer = buffer[:0]
	for len(buffer) < n {
		step := min(n-len(buffer), max(len(buffer), firstStep))
		buffer = slices.Grow(buffer, step)
		got, err := io.ReadFull(s.in, buffer[len(buffer):][:step])
		s.offset += int64(got)
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return buffer[:0], err
		}
		buffer = buffer[:len(buffer)+step]
	}
	return buffer, nil
}

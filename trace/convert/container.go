package convert

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	bufferSize = 64 << 10
	// A gzipped file may grow to maxInflation times its size, once past freeInflation bytes.
	// Real ones reach about 100; the format allows 1,032.
	maxInflation  = 500
	freeInflation = 64 << 20
	// maxGzipLayers allows for a trace.json.gz that was compressed once more on its way.
	maxGzipLayers = 2
)

type container int

const (
	unknownContainer container = iota
	pickleContainer
	jsonContainer
	pageContainer
	zipContainer
)

var (
	textPickleStart = regexp.MustCompile(`^(\([dl]p|[}\]]q\x00)`) // protocols 0 and 1
	jsonStart       = regexp.MustCompile(`^\s*(\{\s*["}]|\[\s*[\[\]{])`)
	pageStart       = regexp.MustCompile(`(?i)^\s*<(!doctype html|html|!--|script)`)
)

func containerOf(content *bufio.Reader) container {
	switch head, _ := content.Peek(HeadSize); {
	case len(head) >= 2 && head[0] == 0x80 && head[1] >= 2 && head[1] < 16, textPickleStart.Match(head):
		return pickleContainer
	case jsonStart.Match(head):
		return jsonContainer
	case pageStart.Match(head):
		return pageContainer
	case bytes.HasPrefix(head, []byte("PK\x03\x04")):
		return zipContainer
	default:
		return unknownContainer
	}
}

// unwrap takes off compression, and decodes text that begins with a byte order mark.
func unwrap(r io.Reader) (*bufio.Reader, error) {
	file := &meter{Reader: r}
	content := bufio.NewReaderSize(file, bufferSize)
	for range maxGzipLayers {
		if magic, _ := content.Peek(2); string(magic) != "\x1f\x8b" {
			break
		}
		inflated, err := gzip.NewReader(content)
		if err != nil {
			return nil, fmt.Errorf("reading the gzip header: %w", err)
		}
		content = bufio.NewReaderSize(&meter{Reader: inflated, compressed: file}, bufferSize)
	}
	return bufio.NewReaderSize(transform.NewReader(content, unicode.BOMOverride(transform.Nop)), bufferSize), nil
}

// meter counts the bytes read, and fails once they are out of proportion to their compressed form.
type meter struct {
	io.Reader
	bytes      int64
	compressed *meter
}

func (m *meter) Read(p []byte) (int, error) {
	if m.compressed != nil && m.bytes > max(freeInflation, maxInflation*m.compressed.bytes) {
		return 0, fmt.Errorf("the gzipped file inflates beyond the limit of %d times its size", maxInflation)
	}
	n, err := m.Reader.Read(p)
	m.bytes += int64(n)
	return n, err
}

// pickleInPage returns the pickle that torch.cuda._memory_viz embeds as {"base64": "..."}.
func pickleInPage(page *bufio.Reader) (io.Reader, error) {
	for afterKey := false; ; {
		token, err := page.ReadSlice('"')
		switch {
		case errors.Is(err, io.EOF):
			return nil, fmt.Errorf("%w: the page has no snapshot inside; use the pickle or the trace that it was drawn from", ErrUnrecognized)
		case err != nil && !errors.Is(err, bufio.ErrBufferFull):
			return nil, fmt.Errorf("reading the page: %w", err)
		case afterKey && string(bytes.ReplaceAll(token, []byte(" "), nil)) == `:"`:
			return base64.NewDecoder(base64.StdEncoding, untilQuote{page}), nil
		}
		afterKey = string(token) == `base64"`
	}
}

type untilQuote struct{ *bufio.Reader }

func (r untilQuote) Read(p []byte) (int, error) {
	text, err := r.Peek(min(len(p), r.Size()))
	if end := bytes.IndexByte(text, '"'); end >= 0 {
		text, err = text[:end], io.EOF
	}
	n, _ := r.Discard(copy(p, text))
	return n, err
}

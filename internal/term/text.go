// Package term formats values for a terminal: sizes, tables, colour and progress. Whatever came
// from a trace goes through Safe, so that it cannot move the cursor or forge a line.
package term

import (
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/jedib0t/go-pretty/v6/text"
	"golang.org/x/term"
)

// Safe spells out the characters that a terminal would act on, line breaks included.
func Safe(s string) string {
	var safe strings.Builder
	for _, r := range s {
		if unicode.IsGraphic(r) {
			safe.WriteRune(r)
		} else {
			safe.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return safe.String()
}

// Bytes spells a size in binary units, to three figures: "7.50 KiB", "412 MiB".
func Bytes(n int64) string {
	switch {
	case -1024 < n && n < 1024:
		return strconv.FormatInt(n, 10) + " B"
	case n < 0:
		return "-" + humanize.IBytesN(uint64(-n), 3)
	}
	return humanize.IBytesN(uint64(n), 3)
}

// ParseBytes reads a size such as "13.49GiB", "500MB" or "4096".
func ParseBytes(size string) (int64, error) {
	n, err := humanize.ParseBytes(size)
	if err != nil || n > math.MaxInt64 {
		return 0, fmt.Errorf("%q is not a size, such as 512MiB or 13.5GB", size)
	}
	return int64(n), nil
}

// Count spells a number of things: "1 block", "1,024 blocks".
func Count[N ~int | ~int64 | ~uint32](n N, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return humanize.Comma(int64(n)) + " " + english.PluralWord(0, thing, "")
}

// Percent spells part as a share of whole.
func Percent(part, whole int64) string {
	if whole == 0 {
		return ""
	}
	return fmt.Sprintf("%.1f%%", 100*float64(part)/float64(whole))
}

// Seconds spells a time in a trace as --at takes it.
func Seconds(d time.Duration) string {
	return strconv.FormatFloat(float64(d.Round(time.Millisecond).Milliseconds())/1e3, 'f', -1, 64) + "s"
}

// Roughly spells an estimated duration: "40 seconds", "3 hours".
func Roughly(d time.Duration) string {
	var now time.Time
	return strings.TrimSpace(humanize.RelTime(now, now.Add(max(d, time.Second)), "", ""))
}

// IsTerminal reports whether w is one.
func IsTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// Style colours text, or leaves it plain. The zero value is plain.
type Style struct{ colour bool }

// StyleFor colours a terminal's text, unless NO_COLOR is set.
func StyleFor(w io.Writer) Style {
	return Style{IsTerminal(w) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

func (s Style) paint(plain string, colours ...text.Color) string {
	if !s.colour || plain == "" {
		return plain
	}
	return text.Colors(colours).EscapeSeq() + plain + text.Reset.EscapeSeq()
}

// Bold marks a heading.
func (s Style) Bold(plain string) string { return s.paint(plain, text.Bold) }

// Faint marks a label or an aside.
func (s Style) Faint(plain string) string { return s.paint(plain, text.Faint) }

// Bad marks a problem.
func (s Style) Bad(plain string) string { return s.paint(plain, text.Bold, text.FgRed) }

// Good marks a clean result.
func (s Style) Good(plain string) string { return s.paint(plain, text.Bold, text.FgGreen) }

package term

import (
	"slices"
	"strings"
)

// Join joins the words that are not empty.
func Join(separator string, words ...string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(words), func(word string) bool { return word == "" }), separator)
}

package sample

import (
	"os"
	"strconv"
	"strings"

	"github.com/gradtrace/gradtrace/trace"
)

// VisibleCard guesses which card this process means by device, for Cards.Sample. CUDA's own order
// may differ from NVML's when the cards differ, so a card's UUID is better where it is known.
func VisibleCard(device trace.Device) string {
	visible := os.Getenv("CUDA_VISIBLE_DEVICES")
	if cards := strings.Split(visible, ","); visible != "" && device.Index() < len(cards) {
		return strings.TrimSpace(cards[device.Index()])
	}
	return strconv.Itoa(device.Index())
}

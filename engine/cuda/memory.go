package cuda

import "errors"

// Available returns the card's free memory.
func (b *Backend) Available() int64 {
	var free, total uint64
	if b.call("cuMemGetInfo", func() result { return b.memoryInfo(&free, &total) }) != nil {
		return 0
	}
	return int64(free)
}

// Alloc takes memory from the driver.
func (b *Backend) Alloc(size int64) (address uint64, err error) {
	err = b.call("cuMemAlloc", func() result { return b.alloc(&address, uint64(size)) })
	return address, err
}

// Free gives memory back, once no kernel can be using it.
func (b *Backend) Free(address uint64, _ int64) error {
	return errors.Join(b.wait(), b.call("cuMemFree", func() result { return b.free(address) }))
}

// The driver's structs for virtual memory: CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
type (
	location struct {
		Kind, Device int32
	}
	pageProperties struct {
		Kind, HandleKinds int32
		Location          location
		_                 [2]uint64
	}
	pageAccess struct {
		Location location
		Flags    int32
	}
)

const (
	locationDevice = 1
	pagePinned     = 1
	readWrite      = 3
)

// Reserve sets aside addresses for an expandable segment.
func (b *Backend) Reserve(size int64) (address uint64, err error) {
	err = b.call("cuMemAddressReserve", func() result { return b.reserve(&address, uint64(size), 0, 0, 0) })
	return address, err
}

// Unreserve gives addresses back.
func (b *Backend) Unreserve(address uint64, size int64) error {
	return b.call("cuMemAddressFree", func() result { return b.unreserve(address, uint64(size)) })
}

// Map puts one page behind reserved addresses.
func (b *Backend) Map(address uint64, size int64) error {
	here, bytes := location{locationDevice, b.handle}, uint64(size)
	return b.within(func() (err error) {
		var page uint64
		if err := b.check("cuMemCreate", b.createPage(&page, bytes, &pageProperties{Kind: pagePinned, Location: here}, 0)); err != nil {
			return err
		}
		// The mapping alone then keeps the page, and Unmap frees it.
		defer func() { err = errors.Join(err, b.check("cuMemRelease", b.dropPage(page))) }()
		if err := b.check("cuMemMap", b.mapPage(address, bytes, 0, page, 0)); err != nil {
			return err
		}
		if err := b.check("cuMemSetAccess", b.setAccess(address, bytes, &pageAccess{here, readWrite}, 1)); err != nil {
			return errors.Join(err, b.check("cuMemUnmap", b.unmapPage(address, bytes)))
		}
		return nil
	})
}

// Unmap frees one page, once no kernel can be using it.
func (b *Backend) Unmap(address uint64, size int64) error {
	return errors.Join(b.wait(), b.call("cuMemUnmap", func() result { return b.unmapPage(address, uint64(size)) }))
}

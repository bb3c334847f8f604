// Package runtime has the memory and handles that the generated bindings need.
//
// The gateway allocates a list by calling back into this module, and nothing may call out meanwhile. Go's
// collector does call out, to read the clock. So it is off, and collections happen at the start of a call.
package runtime

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"unsafe"
)

const leastGarbageBytes = 4 << 20

var (
	started bool
	// The WASI adapter takes two pages for itself before Go's allocator is up.
	early     [3 << 16 / 8]uint64
	earlyUsed uintptr

	heap      = []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	collectAt = uint64(leastGarbageBytes)
)

func init() {
	debug.SetGCPercent(-1)
	started = true
}

func heapBytes() uint64 {
	metrics.Read(heap)
	return heap[0].Value.Uint64()
}

// CollectIfDue collects once the heap has doubled.
func CollectIfDue() {
	if heapBytes() > collectAt {
		runtime.GC()
		collectAt = 2*heapBytes() + leastGarbageBytes
	}
}

// Whole words meet every alignment in the WIT. There is always one, so that the pointer is never nil.
func words(size uintptr) uintptr { return size/8 + 1 }

// The gateway calls this for memory to put a list or a string in. The bindings never resize such a block.
//
//go:wasmexport cabi_realloc
func allocateForHost(_ unsafe.Pointer, _, _, size uintptr) unsafe.Pointer {
	if started {
		return unsafe.Pointer(&make([]uint64, words(size))[0])
	}
	block := early[earlyUsed : earlyUsed+words(size)]
	earlyUsed += words(size)
	return unsafe.Pointer(&block[0])
}

// Allocate returns memory that lives at least as long as pinner pins it.
func Allocate(pinner *runtime.Pinner, size, _ uintptr) unsafe.Pointer {
	block := &make([]uint64, words(size))[0]
	pinner.Pin(block)
	return unsafe.Pointer(block)
}

// Unpin has nothing to do: what the gateway hands over needs no pin, since no collection can overtake it.
func Unpin() {}

// A Handle is one of the gateway's resources, or 0 once it is given back.
type Handle int32

func MakeHandle(number int32) *Handle { return (*Handle)(&number) }

func (h *Handle) Set(number int32) { *h = Handle(number) }

func (h *Handle) Use() int32 {
	if *h == 0 {
		panic("a request, workers or outcome was used after the call that it came with")
	}
	return int32(*h)
}

func (h *Handle) Take() int32 {
	h.Use()
	return h.TakeOrNil()
}

func (h *Handle) TakeOrNil() int32 {
	number := int32(*h)
	*h = 0
	return number
}

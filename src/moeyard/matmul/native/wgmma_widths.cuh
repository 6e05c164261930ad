// The widths of `wgmma` that only tiles with long spans take. See `wgmma.cuh` for the macros.
#pragma once

#include "wgmma.cuh"

// clang-format off
#define NAMES_52 NAMES_48 ", %48, %49, %50, %51"
#define NAMES_60 NAMES_56 ", %56, %57, %58, %59"
#define NAMES_68 NAMES_64 ", %64, %65, %66, %67"
#define NAMES_72 NAMES_68 ", %68, %69, %70, %71"
#define NAMES_76 NAMES_72 ", %72, %73, %74, %75"
#define NAMES_84 NAMES_80 ", %80, %81, %82, %83"
#define NAMES_88 NAMES_84 ", %84, %85, %86, %87"
#define NAMES_92 NAMES_88 ", %88, %89, %90, %91"
#define NAMES_100 NAMES_96 ", %96, %97, %98, %99"

#define SLOTS_52(i) SLOTS_48(i), SLOTS_4(i + 48)
#define SLOTS_60(i) SLOTS_56(i), SLOTS_4(i + 56)
#define SLOTS_68(i) SLOTS_64(i), SLOTS_4(i + 64)
#define SLOTS_72(i) SLOTS_68(i), SLOTS_4(i + 68)
#define SLOTS_76(i) SLOTS_72(i), SLOTS_4(i + 72)
#define SLOTS_84(i) SLOTS_80(i), SLOTS_4(i + 80)
#define SLOTS_88(i) SLOTS_84(i), SLOTS_4(i + 84)
#define SLOTS_92(i) SLOTS_88(i), SLOTS_4(i + 88)
#define SLOTS_100(i) SLOTS_96(i), SLOTS_4(i + 96)

DEFINE_WGMMA(104, 52, 52, 53, 54, 55, 56, 57, 58, 59)
DEFINE_WGMMA(120, 60, 60, 61, 62, 63, 64, 65, 66, 67)
DEFINE_WGMMA(136, 68, 68, 69, 70, 71, 72, 73, 74, 75)
DEFINE_WGMMA(144, 72, 72, 73, 74, 75, 76, 77, 78, 79)
DEFINE_WGMMA(152, 76, 76, 77, 78, 79, 80, 81, 82, 83)
DEFINE_WGMMA(168, 84, 84, 85, 86, 87, 88, 89, 90, 91)
DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93, 94, 95)
DEFINE_WGMMA(184, 92, 92, 93, 94, 95, 96, 97, 98, 99)
DEFINE_WGMMA(200, 100, 100, 101, 102, 103, 104, 105, 106, 107)
// clang-format on

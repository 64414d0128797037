// The arguments of a routing, checked. Checking writes nothing and reads no tensor's data.
#pragma once

#include <sennit/moe.h>

#include "ops/route/params.h"

namespace sennit::route {

struct CheckedRoute {
  DLDevice device;
  RouteParams params;
};

CheckedRoute check_route(const sennit_moe_route_args& args);

}  // namespace sennit::route

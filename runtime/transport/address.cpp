#include "runtime/transport/address.h"

#include <ifaddrs.h>

#include <boost/asio/io_context.hpp>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>

namespace tugline {
namespace {

namespace ip = boost::asio::ip;

std::optional<ip::address> as_ip(const std::string& text) {
  boost::system::error_code error;
  const ip::address address = ip::make_address(text, error);
  return error ? std::nullopt : std::optional(address);
}

[[noreturn]] void refuse_address(const std::string& text) {
  throw Error(pb::Failure::CONFIG, "'", text,
              "' is not an address such as 127.0.0.1:7000, node1:7000 or [::1]:7000");
}

}  // namespace

Address Address::parse_host(const std::string& text) {
  if (as_ip(text)) return {text, 0};
  const bool has_brackets = text.starts_with('[');
  const size_t host_end = has_brackets ? text.find(']') : std::min(text.find(':'), text.size());
  if (text.empty() || host_end == std::string::npos) refuse_address(text);
  Address address{has_brackets ? text.substr(1, host_end - 1) : text.substr(0, host_end), 0};
  if (has_brackets && !as_ip(address.host)) refuse_address(text);
  if (address.host.empty()) address.host = "127.0.0.1";
  const std::string rest = text.substr(has_brackets ? host_end + 1 : host_end);
  if (rest.empty()) return address;
  const char* const end = rest.data() + rest.size();
  if (rest[0] != ':' || std::from_chars(&rest[1], end, address.port).ptr != end ||
      address.port == 0) {
    refuse_address(text);
  }
  return address;
}

Address Address::parse(const std::string& text) {
  Address address = parse_host(text);
  if (address.port == 0) refuse_address(text);
  return address;
}

std::vector<TcpEndpoint> Address::resolve() const {
  if (const auto literal = as_ip(host)) return {{*literal, port}};
  boost::asio::io_context io;
  boost::system::error_code error;
  const auto found =
      ip::tcp::resolver(io).resolve(host, cat(port), ip::resolver_base::numeric_service, error);
  if (error || found.empty()) {
    throw Unreachable(pb::Failure::CONFIG, "cannot find the host of '", text(),
                      "': ", error.message());
  }
  return {found.begin(), found.end()};
}

std::string Address::text() const {
  const std::string name = host.find(':') == std::string::npos ? host : cat("[", host, "]");
  return port == 0 ? name : cat(name, ":", port);
}

std::optional<TcpEndpoint> as_tcp(const Endpoint& endpoint) {
  const int family = endpoint.protocol().family();
  if (family != AF_INET && family != AF_INET6) return std::nullopt;
  TcpEndpoint tcp;
  std::memcpy(tcp.data(), endpoint.data(), endpoint.size());
  if (family == AF_INET6 && tcp.address().to_v6().is_v4_mapped()) {
    tcp.address(ip::make_address_v4(ip::v4_mapped, tcp.address().to_v6()));
  }
  return tcp;
}

bool is_loopback(const std::string& host) {
  const auto literal = as_ip(host);
  return literal ? literal->is_loopback() : host == "localhost";
}

std::string interface_with(const std::string& ip) {
  ifaddrs* first = nullptr;
  check_system_call(getifaddrs(&first) == 0, "list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> all(first, &freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr) continue;
    const bool is_v6 = each->ifa_addr->sa_family == AF_INET6;
    const auto tcp =
        as_tcp(Endpoint(each->ifa_addr, is_v6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in)));
    if (tcp && tcp->address() == as_ip(ip)) return each->ifa_name;
  }
  throw Error(pb::Failure::CONFIG, "no network interface of this host has the address ", ip);
}

}  // namespace tugline

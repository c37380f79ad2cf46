"""Reading rows, rendering chats into priced fields, and finding what to protect."""
